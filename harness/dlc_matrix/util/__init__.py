"""General helpers that do not depend on the rest of dlc-matrix, apart from its errors."""
