"""The shipped models, dtypes, layouts, backends, inputs, sweeps and limits."""
