"""What a training run leaves in MLflow: parameters, curves, plots and the logged model."""
