"""The statistical `Model`, its domain, Gaussian conditioning, and the methods that learn a model from cases."""
