"""The first stage reads a file into a table of cells. Results are written back here too."""
