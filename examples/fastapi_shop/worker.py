import orders

from workerkit import App

app = App()
app.include(orders.handlers)
