"""The notes that tell a user what is doubtful about a fitted model."""
