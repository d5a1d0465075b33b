"""What is measured around a start, and the models that it rules out."""
