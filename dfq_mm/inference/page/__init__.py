"""``review.html``: one offline file in which to look at each prediction and decide on it."""
