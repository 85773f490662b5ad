description: One rank
