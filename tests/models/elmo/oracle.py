"""ELMo's language model a word and a step at a time, in float64."""

import jax
import numpy as np
from scipy.special import expit, log_softmax


def token_vector(params, config, word):
    tokens = params["tokens"]
    body = {"<S>": [256], "</S>": [257]}.get(word) or list(word.encode()[: config.word_length - 2])
    ids = [258, *body, 259] + [260] * (config.word_length - 2 - len(body))
    letters, x = tokens["characters"][ids], []
    for n, (width, _) in enumerate(config.filter_shapes):
        kernel, bias = (tokens[f"filter_{n}"][name] for name in ("kernel", "bias"))
        places = range(len(ids) - width + 1)
        x += [*np.max([np.tensordot(letters[p : p + width], kernel) for p in places], 0) + bias]
    x = np.tanh(x) if config.activation == "tanh" else np.maximum(x, 0)

    def dense(name):
        return x @ tokens[name]["kernel"] + tokens[name]["bias"]

    for n in range(config.highways):
        gate = expit(dense(f"gate_{n}"))
        x = gate * np.maximum(dense(f"transform_{n}"), 0) + (1 - gate) * x
    return dense("projection")


def one_way(params, config, way, words):
    """[layer, word, D], for words in the order that this direction reads them."""
    layers = [np.array([token_vector(params, config, word) for word in words])]
    for layer in range(config.layers):
        lstm, outputs = params[f"{way}_{layer}"], []
        c, h = np.zeros(config.cells), np.zeros(config.dim // 2)
        for x in layers[-1]:
            i, j, f, o = np.split(x @ lstm["inputs"] + h @ lstm["recurrent"] + lstm["bias"], 4)
            c = _clip(expit(f + 1) * c + expit(i) * np.tanh(j), config.cell_clip)
            h = _clip((expit(o) * np.tanh(c)) @ lstm["projection"], config.projection_clip)
            outputs.append(h + x if config.skip and layer else h)
        layers.append(np.array(outputs))
    return np.array(layers)


def layers(params, config, words):
    """[word, layer, dim]."""
    params = _float64(params)
    ahead = one_way(params, config, "forward", ["<S>", *words])[:, 1:]
    back = one_way(params, config, "backward", ["</S>", *words[::-1]])[:, :0:-1]
    return np.concatenate([ahead, back], axis=-1).swapaxes(0, 1)


def perplexity(params, config, ids, way, lines):
    params, losses = _float64(params), []
    for line in lines:
        opening, words = ("<S>", line) if way == "forward" else ("</S>", line[::-1])
        states = one_way(params, config, way, [opening, *words])[-1]
        logits = states @ params["softmax"]["weights"].T + params["softmax"]["bias"]
        targets = [ids.get(word, ids["<unk>"]) for word in [*words, "</s>"]]
        losses += [*-log_softmax(logits, axis=1)[np.arange(len(targets)), targets]]
    return np.exp(np.mean(losses))


def _clip(values, limit):
    return np.clip(values, -limit, limit) if limit else values


def _float64(params):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)
