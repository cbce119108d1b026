"""The public estimator: validate, scale, delegate to a backend, unscale, save."""
