"""The third stage chooses the columns to model, and encodes them as a schema and a tensor."""
