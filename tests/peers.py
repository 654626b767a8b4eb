"""Small random models made and run by transformers, which shares no code with ours."""

import json

import numpy as np
import tokenizers
import torch
import transformers

TEXTS = [
    "The river bank was  muddy, wasn't it?",
    "hello",
    "Café Müller 是苹果, the bank",
    "a [MASK] of<|endoftext|>the river",
]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
POSITIONS = 48

transformers.logging.set_verbosity_error()
torch.set_num_threads(1)


def _saved(model, tokenizer, folder, **options):
    """Weights large enough, and norms and biases uneven enough, that every mistake shows."""
    torch.manual_seed(0)
    for weights in model.parameters():
        weights.data += 0.25 * torch.randn_like(weights)
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    return folder


def gpt_tokenizer():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(
        TEXTS * 2, 300, show_progress=False, special_tokens=["<|endoftext|>"]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token="<|endoftext|>"
    )


def save_gpt(folder, kind="GPT2", *, spare_rows=0, **settings):
    tokenizer = gpt_tokenizer()
    shape = {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": POSITIONS} | settings
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(tokenizer) + spare_rows, eos_token_id=0, bos_token_id=0, **shape
    )
    torch.manual_seed(0)
    return _saved(getattr(transformers, f"{kind}LMHeadModel")(config), tokenizer, folder)


def save_bert(folder, kind="BertForPreTraining", *, dtype=torch.float32, **options):
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "river", "bank", *"是苹果,'?."]
    tokens += [*letters, *(f"##{letter}" for letter in letters)]
    tokenizer = transformers.BertTokenizer({token: id_ for id_, token in enumerate(tokens)})
    config = transformers.BertConfig(
        vocab_size=len(tokens) + 3,
        hidden_size=24,
        num_hidden_layers=2,
        num_attention_heads=3,
        intermediate_size=40,
        max_position_embeddings=POSITIONS,
    )
    torch.manual_seed(0)
    return _saved(getattr(transformers, kind)(config).to(dtype), tokenizer, folder, **options)


def relative_tokenizer(stem):
    marks, letters = ["<s>", "<pad>", "</s>", "<unk>"], [*"abcdefghijklmnopqrstuvwxyz是苹果,'?."]
    if stem == "Roberta":
        learnt = tokenizers.ByteLevelBPETokenizer()
        learnt.train_from_iterator(
            TEXTS * 2, 300, show_progress=False, special_tokens=[*marks, "<mask>"]
        )
        model = json.loads(learnt.to_str())["model"]
        return transformers.RobertaTokenizer(model["vocab"], list(map(tuple, model["merges"])))
    if stem == "XLMRoberta":
        pieces = [*marks, "▁the", "▁river", "▁bank", "▁", *letters, "<mask>"]
        return transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "river", "bank", *letters]
    tokens += [f"##{letter}" for letter in letters]
    tokens = [*marks, *tokens, "<mask>"] if stem == "MPNet" else tokens
    return getattr(transformers, f"{stem}Tokenizer")({token: n for n, token in enumerate(tokens)})


def save_relative(folder, stem, ending="ForMaskedLM", positions=POSITIONS, **settings):
    """`stem` is DistilBert, MPNet, Roberta or XLMRoberta."""
    tokenizer = relative_tokenizer(stem)
    shape = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
    shape |= {"hidden_dim" if stem == "DistilBert" else "intermediate_size": 40}
    config = getattr(transformers, f"{stem}Config")(
        vocab_size=len(tokenizer), max_position_embeddings=positions, **shape, **settings
    )
    torch.manual_seed(0)
    return _saved(getattr(transformers, stem + ending)(config), tokenizer, folder)


def load(source, kind="AutoModel"):
    """The model and its tokenizer. No weight may be missing."""
    model, found = getattr(transformers, kind).from_pretrained(
        source, output_loading_info=True, dtype=torch.float32
    )
    assert not found["missing_keys"] and not found["mismatched_keys"], found
    return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(source)


def run(model, ids, **inputs):
    inputs = {name: torch.tensor(np.array(value)).long() for name, value in inputs.items()}
    return model(torch.tensor(np.array(ids)).long(), output_hidden_states=True, **inputs)


def states(model, ids):
    """[tokens, layers, D] for one sequence."""
    return torch.stack(run(model, [ids]).hidden_states, 2)[0].numpy()


def generate(model, tokenizer, prompt, **options):
    ids = torch.tensor([tokenizer(prompt).input_ids])
    made = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :]
    return tokenizer.decode(made, skip_special_tokens=True).replace("\ufffd", "")
