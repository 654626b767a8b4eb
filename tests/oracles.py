"""The papers restated in plain loops. Nothing here shares code with the library."""

import heapq
import math
from collections import Counter
from fractions import Fraction


def dot(first, second):
    return sum(float(x) * float(y) for x, y in zip(first, second, strict=True))


def cosine(first, second):
    return dot(first, second) / math.sqrt(dot(first, first) * dot(second, second))


def log_sigmoid(x):
    return -math.log1p(math.exp(-x))


def word2vec_block(inputs, outputs, block, *, mode, window, negative, paths=None):
    """One block's summed loss and its number of predictions."""
    tokens, lines, noise, radii = (list(field) for field in block)

    def cost(hidden, word):
        if paths is not None:
            steps = zip(paths.nodes[word], paths.signs[word], strict=True)
            return -sum(log_sigmoid(sign * dot(hidden, outputs[n])) for n, sign in steps if sign)
        others = sum(log_sigmoid(-dot(hidden, outputs[n])) for n in noise if n != word)
        return -log_sigmoid(dot(hidden, outputs[word])) - others * negative / len(noise)

    def context(centre, radius):
        near = [i for i in range(len(tokens)) if 0 < abs(i - centre) <= radius]
        return [i for i in near if lines[i] == lines[centre] != -1]

    total = count = 0.0
    for centre, word in enumerate(tokens):
        if mode == "cbow":
            if around := context(centre, radii[centre]):
                rows = [inputs[tokens[i]] for i in around]
                total += cost([sum(column) / len(rows) for column in zip(*rows, strict=True)], word)
                count += 1
            continue
        for radius in range(1, window + 1):  # The mean over every radius that could be drawn.
            for i in context(centre, radius):
                weight = len(tokens) / (len(tokens) - abs(i - centre)) / window
                total += weight * cost(inputs[tokens[i]], word)
                count += weight
    return total, count


def huffman_cost(counts):
    """The least possible sum of count times code length."""
    heap, cost = sorted(counts), 0
    while len(heap) > 1:
        joined = heapq.heappop(heap) + heapq.heappop(heap)
        heapq.heappush(heap, joined)
        cost += joined
    return cost


def cooccurrences(lines, words, window):
    """X as exact fractions, keyed by pairs of positions in `words`."""
    ids, counts = {word: id_ for id_, word in enumerate(words)}, Counter()
    for line in lines:
        known = [ids[word] for word in line.split() if word in ids]
        for right, word in enumerate(known):
            for left in range(max(0, right - window), right):
                counts[word, known[left]] += Fraction(1, right - left)
                counts[known[left], word] += Fraction(1, right - left)
    return counts


def glove_pair(word, context, word_bias, context_bias, count, x_max=100, alpha=0.75):
    if count == 0:
        return 0.0
    error = dot(word, context) + word_bias + context_bias - math.log(count)
    return ((count / x_max) ** alpha if count < x_max else 1.0) * error**2


def nnlm_logits(params, context):
    """y = b + W x + U tanh(d + H x), with whichever of the parts `params` has."""
    x = [value for word in context for value in params["words"][word]]
    layer = zip(params["layer"]["kernel"].T, params["layer"]["bias"], strict=True)
    hidden = [math.tanh(dot(weights, x) + bias) for weights, bias in layer]
    if "projection" in params:
        hidden = [dot(weights, hidden) for weights in params["projection"]["kernel"].T]
    return [
        float(bias)
        + dot(params.get("outputs", params["words"])[word], hidden)
        + (dot(params["connections"][word], x) if "connections" in params else 0)
        for word, bias in enumerate(params["bias"])
    ]


def cross_entropy(logits, target):
    return math.log(sum(map(math.exp, logits))) - logits[target]


def spearman(first, second):
    def centred_ranks(values):
        ranks = [sum(v < x for v in values) + sum(v == x for v in values) / 2 for x in values]
        return [rank - sum(ranks) / len(ranks) for rank in ranks]

    return cosine(centred_ranks(first), centred_ranks(second))
