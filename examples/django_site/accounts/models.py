from django.db import models


class Account(models.Model):
    email = models.EmailField(unique=True)
    welcomed = models.BooleanField(default=False)
