"""The third stage also lays the rows of a long table out as series on a regular grid of times."""
