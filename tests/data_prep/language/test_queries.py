import itertools

from hypothesis import given
from hypothesis import strategies as st

from data_prep.language.queries import relax_query


@given(st.text(max_size=60))
def test_relax_query_shortens_keeps_required_terms_and_removes_syntax(text):
    queries = relax_query(f"{text} with a cat on it", ["cat"])
    assert all("cat" in query.split() and not set(query) & set('"!:<*?~-|') for query in queries)
    assert all(set(shorter.split()) < set(longer.split()) for longer, shorter in itertools.pairwise(queries))


def test_relax_query_does_not_shorten_phrase():
    assert relax_query("German Shepherd") == ["german shepherd"]
