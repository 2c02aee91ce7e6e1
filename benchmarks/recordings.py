"""Made-up recordings whose cause is known, real ones, and judges that share nothing with a search.

In each made-up problem the classes differ in one parameter, and every other one varies, the phase
included. Class 1 has the cause. The bases in `HELD_OUT` were not looked at while tuning.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal
from scipy.ndimage import gaussian_filter1d, uniform_filter1d

LENGTH, RATE = 400, 100.0


def _bump(lag, centre, width):
    return np.exp(-0.5 * ((lag - centre) / width) ** 2)


def _ring(phase, centre, width):
    return _bump((phase - centre + 0.5) % 1, 0.5, width)


# One cycle of each base signal, from the phase and from the steps since and until an onset.
SHAPES = {
    "beats": lambda p, since, until: (
        3 * (_bump(since, 0, 1.3) + _bump(until, 0, 1.3) * (since > until))
        + 0.8 * _bump(since, 11, 2.5)
    ),
    "machine": lambda p, *_: (
        np.sin(2 * np.pi * p) + 0.5 * np.sin(4 * np.pi * p + 1) + 0.3 * np.sin(6 * np.pi * p + 2)
    ),
    "load": lambda p, *_: 1.5 * _ring(p, 0.35, 0.08) + 2.2 * _ring(p, 0.75, 0.1),
    "breath": lambda p, *_: 2.4 * np.where(p < 0.35, np.sin(p / 0.7 * np.pi) ** 2, (1 - p) / 0.65),
    "gait": lambda p, *_: 2 * _ring(p, 0.1, 0.04) - 1.5 * _ring(p, 0.22, 0.05) + _ring(p, 0.6, 0.1),
}
TUNING, HELD_OUT = ("beats", "machine", "load", "coloured"), ("breath", "gait", "swell")
CAUSES = (
    *("level", "trend", "amplitude", "band", "noise"),
    *("delay", "rate", "regularity", "cycle", "stretch"),
)


def can_plant(cause, base):
    return base in SHAPES or cause not in ("rate", "regularity", "cycle")


def _timing(rng, period, jitter, length):
    """Return each step's phase, and the steps since the last onset and until the next."""
    gaps = period * (1 + jitter * rng.uniform(-1.7, 1.7, int(3 * length / period) + 6))
    onsets = np.cumsum(gaps) - period * rng.uniform(2, 3)
    steps = np.arange(length)
    last = np.searchsorted(onsets, steps, side="right") - 1
    since, until = steps - onsets[last], onsets[last + 1] - steps
    return since / (since + until), since, until


def recording(rng, base, causes=(), channel=1, length=LENGTH):
    """Return three channels of one source, with the `causes` planted in one or, if of time, all."""

    def value(cause, plain, planted):
        return rng.uniform(*(planted if cause in causes else plain))

    steps, margin = np.arange(length), 20
    period, jitter = value("rate", (36, 44), (25, 30)), value("regularity", (0, 0.03), (0.15, 0.22))
    if base in SHAPES:
        timing = _timing(rng, period, jitter, length + margin)
        source = SHAPES[base](*timing)
        place = _bump(timing[1], 18, 2.5) if base == "beats" else _ring(timing[0], 0.5, 0.06)
    else:
        source, place = rng.normal(size=length + margin + 200), np.zeros(length + margin)
        if base == "coloured":
            source = gaussian_filter1d(signal.lfilter([1], [1, -0.85], source), 1.5)[200:]
        else:
            source = signal.lfilter([1], [1, -1.88, 0.94], source)[200:]
        source = 0.8 * source / source.std()
    source = (source - source.mean()) * rng.uniform(0.9, 1.1)
    series = np.empty((3, length))
    for c, gain in enumerate((1.0, 0.8, 1.2)):
        here = causes if c == channel else ()

        def value(cause, plain, planted, here=here):
            return rng.uniform(*(planted if cause in here else plain))

        own = source + value("cycle", (0, 0.05), (0.7, 1.0)) * (place - place.mean())
        own = own[margin - round(value("delay", (0, 1), (5, 8))) :][:length]
        series[c] = (
            gain * value("amplitude", (0.9, 1.1), (1.5, 1.9)) * own
            + value("level", (-0.2, 0.2), (0.7, 1.1))
            + value("trend", (-0.3, 0.3), (1.2, 2.0)) * (steps / length - 0.5)
            + value("band", (0, 0.01), (0.2, 0.3))
            * np.sin(0.4613 * np.pi * steps + rng.random() * 7)
            + value("noise", (0.05, 0.09), (0.2, 0.3)) * rng.normal(size=length)
            + 0.1 * np.sin(steps / rng.uniform(40, 90) + rng.random() * 7)
        )
        if "stretch" in here:
            lag = steps - rng.uniform(0.1, 0.9) * length
            series[c] += (
                rng.uniform(1.5, 2.2) * _bump(lag, 0, 6) * np.sin(lag * rng.uniform(0.8, 1.2))
            )
    return series


def planted(base, causes, n, seed, length=LENGTH):
    """Return `n` series and their classes. Class 1 has all of the `causes`."""
    rng, y = np.random.default_rng(seed), np.arange(n) % 2
    return np.array([recording(rng, base, causes * k, length=length) for k in y]), y


ECG_RATE, ECG_LEADS = 125.0, ["I", "II", "III"]
CONDITIONS = ("normal", "ST elevation", "tachycardia", "fibrillation", "wide QRS", "inverted T")


def ecg(rng, condition, seconds=8):
    """Return leads I, II and III = II - I of a simulated heart, and the times of its beats."""
    times = np.arange(int(seconds * ECG_RATE)) / ECG_RATE
    per_minute = rng.uniform(115, 140) if condition == "tachycardia" else rng.uniform(60, 90)
    spread = 0.35 if condition == "fibrillation" else 0.03
    gaps = 60 / per_minute * (1 + spread * rng.uniform(-1, 1, 4 * seconds))
    beats = np.cumsum(gaps) - rng.uniform(1.5, 2.5)
    wide = rng.uniform(2, 2.5) if condition == "wide QRS" else rng.uniform(0.9, 1.1)
    late, axis = 0.27 * (75 / per_minute) ** 0.4, rng.uniform(0.6, 1.1)
    waves = [  # The time, width, height and axis of each.
        (-0.15, 0.022, 0.13 * (condition != "fibrillation"), 0.9),
        (-0.025 * wide, 0.009 * wide, -0.1, axis),
        (0.0, 0.012 * wide, rng.uniform(0.9, 1.3), axis),
        (0.028 * wide, 0.01 * wide, -0.22, axis),
        (0.13, 0.045, rng.uniform(0.17, 0.27) * (condition == "ST elevation"), 1.05),
        (late, 0.045, rng.uniform(0.22, 0.36) * (-1 if condition == "inverted T" else 1), axis),
    ]
    leads = np.zeros((2, len(times)))
    for centre, width, height, angle in waves:
        wave = _bump(times[:, None] - beats, centre, width).sum(axis=1)
        leads += height * np.cos(angle - np.array([[0], [np.pi / 3]])) * wave
    wander = np.sin(2 * np.pi * rng.uniform(0.1, 0.35, (2, 1)) * times + 7 * rng.random((2, 1)))
    leads += 0.08 * wander + rng.normal(0, rng.uniform(0.01, 0.02), leads.shape)
    return np.vstack([leads, leads[1] - leads[0]]), beats[(beats >= 0) & (beats < seconds)]


def ecgs(n, seed):
    rng, y = np.random.default_rng(seed), np.resize(CONDITIONS, n)
    return np.array([ecg(rng, condition)[0] for condition in y]), y


def is_believable_strip(strip, rate):
    """Tell whether no two beats are within 0.3 s, and none is under 0.55 of their median."""
    sos = signal.butter(2, (8, 25), "bandpass", fs=rate, output="sos")
    power = uniform_filter1d(signal.sosfiltfilt(sos, strip) ** 2, round(0.1 * rate))
    size = np.sqrt(np.abs(power))
    peaks = signal.find_peaks(size, height=0.35 * size.max(), distance=round(0.15 * rate))[0]
    # A beat that an end of the strip cuts is small for no fault of its own.
    peaks = peaks[(peaks > 0.1 * rate) & (peaks < len(strip) - 0.1 * rate)]
    if len(peaks) < 3:
        return False
    return np.diff(peaks).min() >= 0.3 * rate and size[peaks].min() >= 0.55 * np.median(size[peaks])


def is_believable_ecg(leads):
    """Tell whether a simulated ECG has no doubled beat, and its leads are consistent."""
    is_consistent = np.abs(leads[2] - leads[1] + leads[0]).max() < 1e-4
    return is_consistent and is_believable_strip(leads[1], ECG_RATE)


def freq_shapes(n, seed):
    """Return spikes in noise, whose sign and spacing are the class (Queen et al. 2023)."""
    rng, y = np.random.default_rng(seed), np.arange(n) % 4
    X = rng.normal(0, 0.25, (n, 1, 50))
    for series, label in zip(X, y):
        spacing = (10, 17)[label // 2]
        series[0, (np.arange(50) - rng.integers(spacing)) % spacing < 3] += (2, -2)[label % 2]
    return X, y


def freq_shapes_rule(series):
    """Return the class that the runs beyond 1 show, or -1 if they show none."""
    series = np.ravel(series)
    edges = np.flatnonzero(np.diff(np.abs(series) > 1, prepend=False, append=False))
    starts, stops = edges[::2], edges[1::2]
    if len(starts) < 2 or len(set(np.sign(series[starts]))) > 1:
        return -1
    spacing = np.median(np.diff((starts + stops) / 2))
    is_wide = spacing > 13.5
    return (
        2 * is_wide + (series[starts[0]] < 0) if abs(spacing - (10, 17)[int(is_wide)]) <= 2 else -1
    )


TONES = (5, 16, 32, 53)


def tones(n, seed, length=512):
    """Return 10 to 50 tones; the class is which of four given ones sound (Brüsch et al. 2024)."""
    rng, y = np.random.default_rng(seed), np.arange(n) % 16
    X, others = rng.normal(0, 0.1, (n, 1, length)), np.setdiff1d(np.arange(1, 60), TONES)
    for series, label in zip(X, y):
        given = [tone for bit, tone in enumerate(TONES) if label >> bit & 1]
        for tone in (*given, *rng.choice(others, rng.integers(10, 47), replace=False)):
            series += np.sin(2 * np.pi * (tone * np.arange(length) / length + rng.random()))
    return X, y


def share_on_tones(change, label, target):
    """Return the share of a change's energy that is on the tones in which two classes differ."""
    power = np.abs(np.fft.rfft(np.ravel(change))) ** 2
    return sum(power[t] for bit, t in enumerate(TONES) if (label ^ target) >> bit & 1) / power.sum()


STRIP_RATE, BEARING_RATE = 120.0, 12000.0


def strips(data_dir):
    """Return MIT-BIH strips in millivolts, their labels, and their patients."""
    file = np.load(Path(data_dir) / "ecg_strips.npz")
    return file["microvolts"][:, None] / 1000.0, file["label"], file["record"]


def bearings(data_dir, length=1024):
    """Return windows of the Case Western Reserve vibration, in order of time, and their faults."""
    file = np.load(Path(data_dir) / "bearings.npz")
    starts = np.arange(0, min(len(file[name]) for name in file) - length, length // 2)
    X = [file[name][start : start + length] for start in starts for name in file]
    return np.array(X, float)[:, None], np.resize(list(file), len(X))


def electricity_weeks(data_dir):
    """Return a week of Victoria's hourly demand from each midnight on, and its season."""
    table = pd.read_csv(Path(data_dir) / "victoria_electricity.csv")
    months = pd.to_datetime(table.iloc[:, 0], utc=True).dt.month.to_numpy()
    demand = table.filter(regex="(?i)demand").to_numpy(float)[:, 0]
    starts = np.arange(0, len(demand) - 168, 24)
    starts = starts[np.isin(months[starts + 84], (12, 1, 2, 6, 7, 8))]
    seasons = np.where(np.isin(months[starts + 84], (6, 7, 8)), "winter", "summer")
    return np.array([demand[start : start + 168] for start in starts])[:, None], seasons
