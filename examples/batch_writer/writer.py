"""Writes sensor readings into SQLite, hundreds to a transaction."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from pydantic import BaseModel

from workerkit import App, Message

SCHEMA = """CREATE TABLE IF NOT EXISTS readings (
    id TEXT PRIMARY KEY, sensor TEXT, celsius REAL CHECK (celsius >= -273.15))"""
# A message can come twice; its id makes the second write harmless.
INSERT = "INSERT INTO readings VALUES (?, ?, ?) ON CONFLICT (id) DO NOTHING"


class Reading(BaseModel):
    sensor: str
    celsius: float


@asynccontextmanager
async def database(_: object) -> AsyncIterator[sqlite3.Connection]:
    with closing(sqlite3.connect("readings.db", check_same_thread=False)) as connection:
        connection.execute(SCHEMA)
        yield connection


app = App(lifespan=database)


@app.batch_handler("readings")
def write(readings: list[Reading], messages: list[Message]) -> None:
    rows = [(m.id, r.sensor, r.celsius) for m, r in zip(messages, readings, strict=True)]
    with app.state as transaction:
        transaction.executemany(INSERT, rows)
