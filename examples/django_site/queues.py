"""The app by itself, so that views can import it while Django is still loading."""

from workerkit import App

app = App()
