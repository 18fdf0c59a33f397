"""What is written from a model's outputs: files, scores, report sections and the competitions' submissions."""
