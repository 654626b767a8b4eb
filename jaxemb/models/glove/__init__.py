"""GloVe: vectors fitted to the logarithms of co-occurrence counts (Pennington et al. 2014)."""
