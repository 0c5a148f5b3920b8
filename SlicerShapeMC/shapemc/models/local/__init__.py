"""The default learning method, "local": a localized sample covariance plus a smooth prior.

`learner.py` lists the steps. `covariance.py` defines the covariance, and `tuning.py` chooses its weights.
"""
