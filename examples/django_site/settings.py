from pathlib import Path

ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
INSTALLED_APPS = ["accounts"]
ROOT_URLCONF = "accounts.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(__file__).with_name("site.db"),
        "CONN_MAX_AGE": 60,
        "CONN_HEALTH_CHECKS": True,
    }
}
