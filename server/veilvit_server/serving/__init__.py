"""Answering queries from the models in memory."""
