"""One process running one model fast. Importing this package alone does not load torch."""
