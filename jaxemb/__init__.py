"""Train, fine-tune, evaluate and export word embeddings on JAX and Flax.

>>> model = jaxemb.train("word2vec", "corpus.txt", out="runs/w2v")
>>> model.neighbors("king", top=5)
"""

from typing import TYPE_CHECKING

from jaxemb.lazy import exports

if TYPE_CHECKING:
    from jaxemb import data, training
    from jaxemb.api.compare import compare
    from jaxemb.api.demo import demo
    from jaxemb.api.duplicates import duplicates
    from jaxemb.api.finetune import finetune
    from jaxemb.api.index import Index, index, load_index
    from jaxemb.api.launch import launch
    from jaxemb.api.load import load
    from jaxemb.api.model import Model
    from jaxemb.api.plan import plan
    from jaxemb.api.prepare import prepare
    from jaxemb.api.train import train
    from jaxemb.api.vectorizer import Vectorizer
    from jaxemb.config import TrainConfig, setting
    from jaxemb.errors import JaxembError, TransientError, UnknownWordError
    from jaxemb.models.bert.config import BERTConfig
    from jaxemb.models.bert.model import BERT
    from jaxemb.models.bert.objective import BERTBatch, bert_loss, mask_tokens
    from jaxemb.models.elmo.config import ELMoConfig
    from jaxemb.models.elmo.data import ELMoBatch
    from jaxemb.models.elmo.model import ELMo, ScalarMix
    from jaxemb.models.elmo.objective import elmo_loss
    from jaxemb.models.glove.config import GloVeConfig
    from jaxemb.models.glove.model import GloVe
    from jaxemb.models.glove.objective import glove_loss
    from jaxemb.models.gpt.config import GPTConfig
    from jaxemb.models.gpt.model import GPT
    from jaxemb.models.gpt.objective import gpt_loss
    from jaxemb.models.nnlm.config import NNLMConfig
    from jaxemb.models.nnlm.model import NNLM
    from jaxemb.models.nnlm.objective import nnlm_loss
    from jaxemb.models.spec import ModelSpec
    from jaxemb.models.word2vec.config import Word2VecConfig
    from jaxemb.models.word2vec.model import Word2Vec
    from jaxemb.models.word2vec.objective import Word2VecTerms, word2vec_loss
    from jaxemb.nn.losses import sampled_softmax_loss
    from jaxemb.version import __version__

__getattr__, __dir__, __all__ = exports(__name__)
