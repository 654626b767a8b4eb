"""word2vec (Mikolov et al. 2013), trained on blocks of tokens instead of pairs."""
