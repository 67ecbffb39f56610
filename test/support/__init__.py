"""Builders, fakes and assertions that several test modules share."""
