"""The base of the scikit-learn estimators, and the methods that they share."""
