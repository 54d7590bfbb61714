"""Prints the comments that are waiting, then exits: a job for cron, with no worker."""

import asyncio

from pydantic import BaseModel, ValidationError

from workerkit import Accept, App, Discard

app = App()


class Comment(BaseModel):
    author: str
    text: str


async def main() -> None:
    comments = app.queue("comments")
    async with app:
        # If this script dies, what it has not settled comes back after `visibility`.
        while messages := await comments.poll(100, timeout=1, visibility="1m"):
            for message in messages:
                try:
                    comment = Comment.model_validate_json(message.body)
                except ValidationError:
                    await message.settle(Discard("not a comment"))
                else:
                    print(f"{comment.author!r} wrote {comment.text!r}", flush=True)
            # One round trip. The first settlement wins, so the discards stand.
            await comments.settle(messages, Accept())


if __name__ == "__main__":
    asyncio.run(main())
