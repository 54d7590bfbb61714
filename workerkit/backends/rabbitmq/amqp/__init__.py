"""AMQP 1.0 as RabbitMQ speaks it: connections, sessions and links. It knows no workerkit queue."""
