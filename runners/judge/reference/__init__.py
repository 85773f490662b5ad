"""The fp64 truth and the floor's model. No other part of the judge runs a model."""
