"""The default method: localized sample covariance and a smooth prior, weighted by the training cases themselves."""
