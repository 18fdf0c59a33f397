"""Kubeflow components, each a few lines around a public function.

kfp copies a component's source into the pipeline and runs it alone, so each imports what it needs inside itself.
It uses only public names, because it runs in an image that may hold a later release.
Options travel as JSON text, because kfp turns the integers of a dict into floats. Each step returns a value
that the next one takes, because kfp's DockerRunner can report success for a container that failed.
With `job`, the model already ran on Vertex AI. The step records its outputs.
"""
