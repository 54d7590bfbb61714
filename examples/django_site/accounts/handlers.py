from accounts.models import Account
from workerkit import Handlers

handlers = Handlers()


@handlers.handler("welcome")
def welcome(account_id: int) -> None:
    """A plain function runs in a thread, where the ORM works as it does in a view."""
    account = Account.objects.get(id=account_id)
    if not account.welcomed:  # a message can come twice
        print(f"welcome, {account.email!r}", flush=True)
        account.welcomed = True
        account.save(update_fields=["welcomed"])
