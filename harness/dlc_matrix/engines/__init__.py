"""Container engines. Other packages use only the interface in `base`, and get an engine from `connection`."""
