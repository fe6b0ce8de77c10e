"""osu! beatmaps as sequences of points. `docs/beatmaps.md` describes the encoding."""
