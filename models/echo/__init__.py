"""Acoustic echo cancellation: a delay estimator, an adaptive filter and a trained suppressor."""
