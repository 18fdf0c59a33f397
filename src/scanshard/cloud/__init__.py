"""What Vertex AI and Dataflow require, as plain data. None of it has run on the real services."""
