"""Every provider, by the name of its field in a pool's spec."""

from collections.abc import Mapping

from poolkeeper.backends.azure.prices import RetailPrices
from poolkeeper.backends.azure.provider import AzureProvider
from poolkeeper.backends.google.catalog import BillingCatalog
from poolkeeper.backends.google.provider import GoogleProvider
from poolkeeper.backends.kubernetes.provider import KubernetesProvider
from poolkeeper.backends.local.provider import LocalProvider
from poolkeeper.backends.provider import Provider

Providers = Mapping[str, Provider]

PROVIDERS: Providers = {
    "azure": AzureProvider(price_source=RetailPrices()),
    "google": GoogleProvider(price_source=BillingCatalog()),
    "kubernetes": KubernetesProvider(),
    "local": LocalProvider(),
}
