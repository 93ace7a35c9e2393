/* The files of an export. Each is compared with its checksum before it is used. */

#define REMEDY                                                                                     \
    "Copy the folder again, or tune again with this --out and --trials 0 to write it afresh."

typedef struct {
    const char *name;
    size_t bytes;
    uint32_t crc32;
} FileEntry;

typedef struct {
    const char *path;
    int descriptor;
} Folder;

static uint32_t crc_tables[8][256];

static void fill_crc_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int table = 0; table < 8; crc_tables[table++][byte] = crc)
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
    }
}

/* zlib's CRC-32, eight bytes at a time. */
static uint32_t crc32_of(const void *data, size_t bytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_crc_tables);
    const unsigned char *next = data;
    uint32_t crc = UINT32_MAX;
    for (uint64_t word; bytes >= 8; bytes -= 8, next += 8) {
        memcpy(&word, next, 8);
        word ^= crc, crc = 0;
#pragma GCC unroll 8
        for (int at = 0; at < 8; at++) crc ^= crc_tables[7 - at][word >> 8 * at & 255];
    }
    while (bytes--) crc = crc >> 8 ^ crc_tables[0][(crc ^ *next++) & 255];
    return ~crc;
}

static nltsp_status unreadable(const Folder *folder, const char *name) {
    return fail(NLTSP_BAD_FILE, "cannot read %.400s/%s: %s. " REMEDY, folder->path, name,
                strerror(errno));
}

static nltsp_status damaged(const Folder *folder, const char *name) {
    return fail(NLTSP_BAD_FILE, "%.400s/%s is damaged, or is from another export. " REMEDY,
                folder->path, name);
}

/* Opens a file of the export, and returns its descriptor or -1. It looks first in the hidden folder
 * where the files of a new export wait while they replace the old ones. */
static int open_current(const Folder *folder, const char *name, struct stat *status) {
    char arriving[256];
    snprintf(arriving, sizeof arriving, ".nltsp-arriving/%s", name);
    int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK,
        file = openat(folder->descriptor, arriving, flags);
    if (file < 0) file = openat(folder->descriptor, name, flags);
    if (file >= 0 && fstat(file, status)) return close(file), -1;
    return file;
}

/* Reads a whole file into memory, which the caller frees, also after a failure. */
static nltsp_status read_file(const Folder *folder, const char *name, void **data, size_t *bytes) {
    struct stat status;
    int file = open_current(folder, name, &status);
    if (file < 0) return unreadable(folder, name);
    ssize_t count = 0;
    *bytes = 0, *data = malloc(status.st_size + 1);
    while (*data && (count = read(file, (char *)*data + *bytes, status.st_size - *bytes)) > 0)
        *bytes += count;
    nltsp_status found = !*data      ? no_memory(status.st_size)
                         : count < 0 ? unreadable(folder, name)
                                     : NLTSP_OK;
    close(file);
    return found;
}

/* A network's mapped weights. `changed_ns` is the file's ctime when its checksum last matched. */
typedef struct {
    FileEntry entry;
    int file;
    void *data;
    _Atomic int64_t changed_ns;
} Mapping;

/* Whether the file still has the weights. A program that copies onto it changes what is mapped. */
static bool is_intact(Mapping *mapping) {
    struct stat status;
    if (!mapping->data) return true;
    if (fstat(mapping->file, &status)) return false;
    int64_t changed_ns = status.st_ctim.tv_sec * 1000000000 + status.st_ctim.tv_nsec;
    if ((size_t)status.st_size != mapping->entry.bytes) return false;
    if (changed_ns == mapping->changed_ns) return true;
    if (crc32_of(mapping->data, mapping->entry.bytes) != mapping->entry.crc32) return false;
    mapping->changed_ns = changed_ns;
    return true;
}

static nltsp_status map_weights(const Folder *folder, Mapping *mapping) {
    struct stat status;
    const FileEntry *entry = &mapping->entry;
    if (!entry->bytes) return NLTSP_OK;
    if ((mapping->file = open_current(folder, entry->name, &status)) < 0)
        return unreadable(folder, entry->name);
    void *data = mmap(NULL, entry->bytes, PROT_READ, MAP_PRIVATE, mapping->file, 0);
    if (data == MAP_FAILED) {
        nltsp_status found = unreadable(folder, entry->name);
        return close(mapping->file), found;
    }
    madvise(data, entry->bytes, MADV_HUGEPAGE);
    mapping->data = data, mapping->changed_ns = -1;
    return is_intact(mapping) ? NLTSP_OK : damaged(folder, entry->name);
}

static void unmap_weights(Mapping *mapping) {
    if (mapping->data) munmap(mapping->data, mapping->entry.bytes), close(mapping->file);
}

/* A loaded copy of a library. It is a copy, so that the code that runs is the code that was
 * checked. */
typedef struct {
    FileEntry entry;
    int copy;
    void *handle;
} Code;

/* A library may get the addresses of one that another thread has unloaded. The loader's lock orders
 * the two, but ThreadSanitizer cannot see that lock. It sees this count, which changes before each
 * unloading and after each loading. */
static atomic_uint loader_turns;

/* Loads the library in the descriptor `copy`. dlopen reuses any loaded library of the same path,
 * so the descriptor is renumbered until its path is new. */
static void *load_copy(int *copy) {
    for (;;) {
        char path[40];
        snprintf(path, sizeof path, "/proc/self/fd/%d", *copy);
        void *namesake = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
        if (!namesake) return dlopen(path, RTLD_NOW | RTLD_LOCAL);
        dlclose(namesake);
        int higher = fcntl(*copy, F_DUPFD_CLOEXEC, *copy + 1);
        if (higher < 0) return NULL;
        close(*copy), *copy = higher;
    }
}

static nltsp_status load_bytes(const Folder *folder, Code *code, const void *content,
                               size_t bytes) {
    const char *name = code->entry.name;
    if (bytes != code->entry.bytes || crc32_of(content, bytes) != code->entry.crc32)
        return damaged(folder, name);
    if ((code->copy = memfd_create("nltsp", MFD_CLOEXEC)) < 0) return unreadable(folder, name);
    bool is_written = write(code->copy, content, bytes) == (ssize_t)bytes;
    if (is_written) code->handle = load_copy(&code->copy);
    loader_turns++;
    if (code->handle) return NLTSP_OK;
    const char *reason = is_written ? dlerror() : NULL;
    fail(NLTSP_BAD_FILE,
         "cannot load %.400s/%s: %s. It needs /proc, and perhaps a newer C library.", folder->path,
         name, reason ? reason : strerror(errno));
    return close(code->copy), NLTSP_BAD_FILE;
}

static nltsp_status load_code(const Folder *folder, Code *code) {
    void *content = NULL;
    size_t bytes = 0;
    nltsp_status status = read_file(folder, code->entry.name, &content, &bytes);
    if (status == NLTSP_OK) status = load_bytes(folder, code, content, bytes);
    free(content);
    return status;
}

static void unload_code(Code *code) {
    loader_turns++;
    if (code->handle) dlclose(code->handle), close(code->copy);
}
