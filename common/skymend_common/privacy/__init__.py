"""Image-level differential privacy: bounded statistics, Gaussian noise, a short schedule and the accountant."""
