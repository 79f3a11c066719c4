# Every registry that upstream's suite knows is one of the cluster's own. Port 5001 wants a login, and nothing listens on 5009.
buildImageRegistry: localhost:5000
cloudProviderGcpRegistry: localhost:5000
dockerLibraryRegistry: localhost:5000
gcAuthenticatedRegistry: localhost:5001
gcEtcdRegistry: localhost:5000
gcRegistry: localhost:5000
invalidRegistry: localhost:5009
privateRegistry: localhost:5001
promoterE2eRegistry: localhost:5000
sigStorageRegistry: localhost:5000
