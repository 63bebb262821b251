"""A real RabbitMQ for the tests: from testcontainers if a container engine has the image, else the private one.

FEDMQ_TEST_BROKER=container or =private forces either, and FEDMQ_TEST_IMAGE names another image.
"""

import os
from contextlib import contextmanager

from fedmq.broker.server import private_broker

IMAGE = os.environ.get("FEDMQ_TEST_IMAGE", "rabbitmq:4.2")


def engine_has_image():
    import docker

    try:
        images = docker.from_env(timeout=60).images
        return bool(images.list(IMAGE) or images.pull(IMAGE))
    except Exception:
        return False


@contextmanager
def container_broker():
    from testcontainers.community.rabbitmq import RabbitMqContainer

    with RabbitMqContainer(IMAGE, username="fedmq", password="fedmq", vhost="fedmq") as container:
        yield f"amqp://fedmq:fedmq@{container.get_container_host_ip()}:{container.get_exposed_port(5672)}/fedmq"


def any_broker():
    choice = os.environ.get("FEDMQ_TEST_BROKER") or ("container" if engine_has_image() else "private")
    return {"container": container_broker, "private": private_broker}[choice]()
