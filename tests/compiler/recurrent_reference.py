"""RNN, GRU and LSTM in float64, written from the ONNX specification."""

import numpy as np

# Each activation's function, and how many of alpha and beta it takes.
ACTIVATIONS = {
    "Relu": (lambda x: np.maximum(x, 0), 0),
    "Tanh": (np.tanh, 0),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 0),
    "Affine": (lambda x, a, b: a * x + b, 2),
    "LeakyRelu": (lambda x, a: np.where(x >= 0, x, a * x), 1),
    "ThresholdedRelu": (lambda x, a: np.where(x >= a, x, 0), 1),
    "ScaledTanh": (lambda x, a, b: a * np.tanh(b * x), 2),
    "HardSigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), 2),
    "Elu": (lambda x, a: np.where(x >= 0, x, a * np.expm1(np.minimum(x, 0))), 1),
    "Softsign": (lambda x: x / (1 + abs(x)), 0),
    "Softplus": (lambda x: np.logaddexp(0, x), 0),
}
DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _functions(op, directions, attributes):
    values = [iter(attributes.get("activation_alpha", [])), iter(attributes.get("activation_beta", []))]
    for name in attributes.get("activations", DEFAULTS[op] * directions):
        function, count = ACTIVATIONS[name]
        parameters = [next(each) for each in values[:count]]
        yield lambda x, function=function, parameters=parameters: function(x, *parameters)


def _step(op, attributes, functions, projected, r, r_bias, peepholes, h, c):
    limit = attributes.get("clip", np.inf)
    f, g = (lambda x, each=each: each(np.clip(x, -limit, limit)) for each in (functions * 2)[:2])
    if op == "RNN":
        return f(projected + r @ h + r_bias), c
    if op == "GRU":
        (xz, xr, xn), (rz, rr, rn), (bz, br, bn) = (np.split(part, 3) for part in (projected, r, r_bias))
        z, reset = f(xz + rz @ h + bz), f(xr + rr @ h + br)
        recalled = reset * (rn @ h + bn) if attributes.get("linear_before_reset") else rn @ (reset * h) + bn
        return (1 - z) * g(xn + recalled) + z * h, c
    (i, o, forget, new), (pi, po, pf) = np.split(projected + r @ h + r_bias, 4), np.split(peepholes, 3)
    i = f(i + pi * c)
    c = (1 - i if attributes.get("input_forget") else f(forget + pf * c)) * c + i * g(new)
    return f(o + po * c) * functions[2](c), c


def reference(op, attributes, X, W, R, B=None, lengths=None, h0=None, c0=None, P=None):
    if attributes.get("layout"):
        X, h0, c0 = (None if x is None else x.swapaxes(0, 1) for x in (X, h0, c0))
    (steps, batch, _), (directions, rows, size) = X.shape, R.shape
    functions, each = list(_functions(op, directions, attributes)), len(DEFAULTS[op])
    B = np.zeros((directions, 2 * rows)) if B is None else B
    P = np.zeros((directions, 3 * size)) if P is None else P
    y = np.zeros((steps, directions, batch, size))
    h, c = (np.zeros(y.shape[1:]) if first is None else np.float64(first) for first in (h0, c0))
    for d, row in np.ndindex(directions, batch):
        times = range(steps if lengths is None else lengths[row])
        if not times:  # the standard is silent, and ONNX Runtime gives zeros
            h[d, row] = c[d, row] = 0
        for t in reversed(times) if d or attributes.get("direction") == "reverse" else times:
            projected = np.float64(W[d]) @ X[t, row] + B[d, :rows]
            own = functions[d * each : (d + 1) * each]
            h[d, row], c[d, row] = _step(op, attributes, own, projected, R[d], B[d, rows:], P[d], h[d, row], c[d, row])
            y[t, d, row] = h[d, row]
    return (y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)) if attributes.get("layout") else (y, h, c)
