"""Small tools that know nothing of matrices."""
