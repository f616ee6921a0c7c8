"""Licence codes, in Openverse's spelling."""

import re
from collections.abc import Iterable

from data_prep.errors import require, require_choice

CODES = ("by", "by-sa", "by-nd", "by-nc", "by-nc-sa", "by-nc-nd", "cc0", "pdm")
_CODES_BY_GROUP = {
    "commercial": {code for code in CODES if "nc" not in code},
    "modification": {code for code in CODES if "nd" not in code},
}


def normalize_licence_code(name: str) -> str:
    """Converts `CC BY-SA 4.0` or `cc-by-sa-4.0` to `by-sa`. Returns a name that has no code unchanged."""
    slug = re.sub(r"[\s_]+", "-", name.strip().lower())
    if match := re.fullmatch(r"(?:cc-)?(by(?:-nc)?(?:-sa|-nd)?)(?:-\d.*)?", slug):
        return match[1]
    if re.fullmatch(r"cc-?(0|zero)(-.*)?", slug):
        return "cc0"
    return "pdm" if re.fullmatch(r"pdm?(-.*)?|public-domain(-mark)?", slug) else name


def resolve_allowed_licences(names: Iterable[str]) -> tuple[str, ...]:
    """Intersects the codes in `names` (all codes, if it has none) with each group in `names`.

    Returns () for empty `names`, which allows every licence, including an unknown one.
    """
    requested = [normalize_licence_code(name).lower() for name in names]
    for name in requested:
        require_choice("licence", name, [*CODES, *_CODES_BY_GROUP])
    groups = [_CODES_BY_GROUP[name] for name in requested if name in _CODES_BY_GROUP]
    codes = (set(requested) & set(CODES) or set(CODES)).intersection(*groups)
    require(bool(codes), f"no licence is {' and '.join(requested)}; give either codes or groups")
    return tuple(sorted(codes)) if requested else ()
