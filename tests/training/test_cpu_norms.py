import keras
import numpy as np
import pytest
import tensorflow as tf

from scanshard.training.backends.cpu_norms import quicken_norms


@pytest.mark.parametrize(("shape", "groups"), [((24, 20, 25, 12), 4), ((130, 128, 8), 1), ((9, 9, 8), 2)])
def test_values_gradients_and_the_saved_file_are_those_of_keras(tmp_path, shape, groups):
    random = np.random.default_rng(0)
    network = keras.Sequential([keras.Input(shape), keras.layers.GroupNormalization(groups)])
    network.set_weights([random.normal(1, 0.5, shape[-1]), random.normal(0, 0.5, shape[-1])])
    x, slopes = (
        tf.constant(random.normal(mean, 2, (2, *shape)) + np.arange(shape[-1]), tf.float32) for mean in (50, 0)
    )

    def results(network):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = network(x)
        return [y, *tape.gradient(y, [x, *network.weights], slopes)]

    expected = results(network)
    quicken_norms(network)
    network.save(tmp_path / "model.keras")
    for own in (network, keras.saving.load_model(tmp_path / "model.keras")):
        for found, wanted in zip(results(own), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-3 * np.abs(wanted).max())
