"""Glacier on torch and Keras. These skip where torch is absent; CI makes sure that it is not."""

import collections
import copy
import dataclasses

import numpy as np
import pytest
from made_up import Blend, assert_same, bumps

from tscf import Constraints, Glacier

torch = pytest.importorskip("torch")
nn = torch.nn

X, y = bumps(channels=2, length=16)


def trained(network, X=X):
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(torch.tensor(X).float()), torch.tensor(y)).backward()
        optimiser.step()
    optimiser.zero_grad()
    return network


def label_of(network, series):
    return copy.deepcopy(network).eval()(torch.tensor(series[None]).float()).argmax().item()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 8, batch_first=True)
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2))

    def forward(self, batch):
        return self.head(self.lstm(batch)[0].mean(dim=1))


class Then(nn.Module):
    def __init__(self, network, finish, start=lambda batch: batch):
        super().__init__()
        self.network, self.finish, self.start = network, finish, start

    def forward(self, batch):
        return self.finish(self.network(self.start(batch)))


@pytest.fixture(scope="module")
def cnn():
    torch.manual_seed(0)
    return trained(nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(56, 2)))


def test_a_module_left_in_training_mode_is_repeatable_and_unchanged():
    torch.manual_seed(0)
    turned = X.transpose(0, 2, 1)
    network = trained(Recurrent(), turned)
    network.lstm.eval()
    state, modes = copy.deepcopy(network.state_dict()), [m.training for m in network.modules()]
    explainer = Glacier(network, turned, channels_last=True)
    result = explainer.explain(turned[0])
    assert result.valid and label_of(network, result.counterfactual) == result.target
    with torch.inference_mode():
        assert_same(explainer.explain(torch.tensor(turned[0])), result)
    assert modes == [m.training for m in network.modules()]
    assert all(torch.equal(value, state[key]) for key, value in network.state_dict().items())
    assert all(parameter.grad is None for parameter in network.parameters())


@pytest.mark.parametrize(
    "finish",
    [
        lambda out: out.softmax(1),
        lambda out: out.log_softmax(1),
        lambda out: out[:, 1] - out[:, 0],
        lambda out: (out[:, 1:] - out[:, :1]).sigmoid(),
        lambda out: (out[:, 1:] - out[:, :1]).squeeze(),
        lambda out: (out, None),
        lambda out: out.argmax(1),
    ],
)
def test_every_kind_of_output_means_the_same_class(cnn, finish):
    for result in Glacier(Then(cnn, finish), X).explain_batch(X[:2]):
        assert result.valid and label_of(cnn, result.original) == result.original_label
        assert label_of(cnn, result.counterfactual) == result.label


def test_autograd_matches_finite_differences_with_far_fewer_rows(cnn):
    exact = Glacier(cnn, X, tau=0.5, stretch_penalty=0).explain(X[0])
    detached = Then(cnn, lambda out: out, torch.Tensor.detach)
    probed = Glacier(detached, X, tau=0.5, stretch_penalty=0).explain(X[0])
    assert np.linalg.norm(probed.change) == pytest.approx(np.linalg.norm(exact.change), rel=0.05)
    assert exact.meta["n_model_rows"] < probed.meta["n_model_rows"] - 30


def test_the_exact_gradient_is_the_slope_of_the_measure(cnn):
    class Comparing(Glacier):
        def search(self, query):
            nudges = 1e-3 * np.eye(32).reshape(32, 2, 16)
            slopes = (query.measure(query.x + nudges) - query.measure(query.x - nudges)) / 2e-3
            error = query.gradient(query.x)[1].ravel() - slopes
            assert np.linalg.norm(error) < 0.02 * np.linalg.norm(slopes)
            return super().search(query)

    assert all(Comparing(cnn, X).explain(x).valid for x in X[:3])


def test_a_network_of_flat_float64_input():
    torch.manual_seed(0)
    network = trained(nn.Linear(32, 2), X.reshape(60, -1)).double()
    result = Glacier(network, X).explain(X[0])
    assert network(torch.tensor(result.counterfactual.ravel())).argmax() == result.target


def test_a_torch_autoencoder(cnn):
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(32, 12))
            self.up = nn.Sequential(nn.LeakyReLU(0.5), nn.Linear(12, 32), nn.Unflatten(1, (2, 16)))

        def encode(self, batch):
            return self.down(batch)

        def decode(self, codes):
            return self.up(codes)

    torch.manual_seed(0)
    explainer = Glacier(cnn, X, autoencoder=Coder(), constraints=Constraints(window=(1, 16)))
    result = explainer.explain(X[0])
    assert label_of(cnn, result.counterfactual) == result.target
    assert not result.change[:, 0].any()
    assert_same(explainer.explain(X[0]), result)


@pytest.mark.parametrize(("n_outputs", "activation"), [(2, "softmax"), (1, "sigmoid")])
@pytest.mark.filterwarnings("ignore")
def test_keras(n_outputs, activation, capsys):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    turned = X.transpose(0, 2, 1)
    layers = (
        keras.layers.Conv1D(4, 3),
        keras.layers.Flatten(),
        keras.layers.Dense(n_outputs, activation),
    )
    model = keras.Sequential([keras.Input((16, 2)), *layers])
    loss = "sparse_categorical_crossentropy" if n_outputs == 2 else "binary_crossentropy"
    model.compile(keras.optimizers.Adam(0.02), loss)
    model.fit(turned, y, epochs=10, verbose=0)
    result = Glacier(model, turned, channels_last=True).explain(turned[0])
    assert result.valid and result.target == 1 and not capsys.readouterr().out
    assert model.predict(result.counterfactual[None], verbose=0)[0, -1] > 0.5


@dataclasses.dataclass
class Record:
    features: object
    scores: object


@pytest.mark.parametrize(
    "pack",
    [
        lambda *parts: parts,
        lambda *parts: list(parts),
        lambda *parts: dict(zip("ab", parts)),
        collections.namedtuple("Pair", "features scores"),
        Record,
    ],
)
def test_of_several_outputs_the_one_that_fits_y_is_taken(cnn, pack):
    network = Then(cnn, lambda out: pack(out.repeat(1, 4).flip(1), out))
    result = Glacier(network, (X, y)).explain(X[0])
    assert result.valid and label_of(cnn, result.counterfactual) == result.target == 1
    with pytest.raises(ValueError, match=r"several outputs.*To choose"):
        Glacier(network, X)


def test_a_softmax_in_bfloat16_is_read_as_probabilities(cnn):
    # Three shares in bfloat16 miss a sum of one by more than two do.
    narrow = Then(copy.deepcopy(cnn), lambda out: nn.functional.pad(out / 4, (0, 1)).softmax(1))
    result = Glacier(narrow.bfloat16(), X).explain(X[0], class_of_interest=1)
    own = narrow(torch.tensor(result.counterfactual[None]).bfloat16())[0, 1].item()
    assert result.valid and result.confidence == pytest.approx(own, abs=0.01)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_frozen_and_on_workers(cnn):
    frozen = torch.jit.freeze(torch.jit.script(copy.deepcopy(cnn).eval()))
    assert_same(Blend(frozen, X).explain(X[0]), Blend(cnn, X).explain(X[0]))
    results = Blend(frozen, X).explain_batch(X[:2], n_jobs=2)
    assert [label_of(cnn, result.counterfactual) for result in results] == [1, 0]


def test_skorch_gets_float32(cnn):
    from skorch import NeuralNetClassifier

    model = NeuralNetClassifier(cnn, criterion=nn.CrossEntropyLoss, classes=[0, 1]).initialize()
    result = Glacier(model, X.astype("f4")).explain(X[0].astype("f4"))
    assert result.valid and model.predict(result.to_input()[None]) == result.target


def test_gradients_are_taken_with_cudnn_off(cnn):
    seen = []

    def note(batch):
        seen.append((batch.requires_grad, torch.backends.cudnn.enabled))
        return batch

    Glacier(Then(cnn, lambda out: out, note), X).explain(X[0])
    assert set(seen) == {(True, False), (False, True)} and torch.backends.cudnn.enabled


def test_a_network_that_only_happens_to_run_on_this_layout_is_refused():
    with pytest.raises(ValueError, match="output"):
        Glacier(nn.Linear(16, 2), X)


@pytest.mark.filterwarnings("ignore")
def test_keras_masking_a_fixed_batch_size_and_state():
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    turned = X.transpose(0, 2, 1)[:, :6].copy()
    turned[:, 5] = -9
    recurrent = keras.layers.SimpleRNN(3, stateful=True)
    layers = keras.layers.Masking(-9), recurrent, keras.layers.Dense(1)
    model = keras.Sequential([keras.Input(batch_shape=(32, 6, 2)), *layers])
    middle = np.median(model.predict_on_batch(turned[:32]))
    state = recurrent.states[0].numpy().copy()
    explainer = Blend(model, turned[:10], output="values")
    result = explainer.explain(turned[0], output_range=(middle + 0.01, None))
    np.testing.assert_array_equal(recurrent.states[0].numpy(), state)
    recurrent.reset_state()
    assert result.valid and result.missing[:, 5].all() and result.missing.sum() == 2
    assert model.predict_on_batch(np.tile(result.counterfactual, (32, 1, 1)))[0] > middle
