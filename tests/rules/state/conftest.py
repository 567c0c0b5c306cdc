from round_trip import ported  # noqa: F401
