"""The fourth stage divides the rows into training, validation and test parts, and measures and screens them."""
