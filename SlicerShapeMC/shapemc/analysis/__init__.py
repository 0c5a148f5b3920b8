"""Evaluation of models on cases that they were not trained on."""
