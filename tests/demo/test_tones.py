import numpy as np

from mldev.demo import TONES, tone_samples, tones_model
from support.tflite import assert_matches, reference


def test_litert_reads_the_file_and_tells_the_tones_apart():
    model = tones_model()
    clips, labels = tone_samples(400, seed=5)
    found = [reference(model, [clip[None]])[0].argmax() for clip in clips]
    assert np.mean(found == labels) > 0.95


def test_native_results_equal_literts():
    assert_matches(tones_model(), [[clip[None]] for clip in tone_samples(20)[0]])


def test_labels_name_the_strongest_frequency():
    clips, labels = tone_samples(800)
    for label, frequency in enumerate(TONES):
        power = np.abs(np.fft.rfft(clips[labels == label], 8000)).mean(axis=0)
        assert abs(power.argmax() - frequency) < 15


def test_the_model_is_fixed_and_samples_follow_their_seed():
    assert tones_model() == tones_model()
    assert np.array_equal(tone_samples(5, seed=1)[0], tone_samples(5, seed=1)[0])
    assert not np.array_equal(tone_samples(5, seed=1)[0], tone_samples(5, seed=2)[0])
