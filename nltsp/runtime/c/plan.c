/* nltsp.plan, as plan_file.py writes it. It is read only once its checksum is right. */

#define PLAN "nltsp.plan"
enum { PLAN_FORMAT = 1, MARK_WORDS = 3, HEADER_WORDS = MARK_WORDS + 2 };

/* A cursor over a list of words. In the file, a list is its length in words and then its items. */
typedef struct {
    const int64_t *next, *end;
} Words;

static int64_t take(Words *words) { return *words->next++; }

static Words take_list(Words *words) {
    int64_t count = take(words);
    words->next += count;
    return (Words){words->next - count, words->next};
}

static const char *take_text(Words *words) { return (const char *)take_list(words).next; }

static size_t count_lists(Words words) {
    size_t count = 0;
    for (; words.next < words.end; count++) take_list(&words);
    return count;
}

static Words list_at(Words words, size_t at) {
    while (at--) take_list(&words);
    return take_list(&words);
}

static FileEntry take_entry(Words *words) {
    FileEntry entry = {take_text(words), 0, 0};
    entry.bytes = take(words), entry.crc32 = take(words);
    return entry;
}

/* Reads the file, and gives a list with a list for each instruction set, best first. */
static nltsp_status read_plan(const Folder *folder, void **content, Words *variants) {
    size_t bytes = 0;
    nltsp_status status = read_file(folder, PLAN, content, &bytes);
    if (status && faccessat(folder->descriptor, PLAN, F_OK, 0) &&
        !faccessat(folder->descriptor, "network.json", F_OK, 0))
        return fail(NLTSP_BAD_FILE,
                    "%.400s/" PLAN " is missing. Only Python can load a network that has parts in "
                    "ONNX Runtime or PyTorch. For any other: " REMEDY,
                    folder->path);
    TRY(status);
    const int64_t *words = *content;
    if (bytes < 8 * HEADER_WORDS || bytes % 8 || memcmp(words, "written by nltsp", 16))
        return damaged(folder, PLAN);
    if (words[MARK_WORDS] != crc32_of(words + MARK_WORDS + 1, bytes - 8 * (MARK_WORDS + 1)))
        return damaged(folder, PLAN);
    if (words[MARK_WORDS + 1] != PLAN_FORMAT)
        return fail(NLTSP_BAD_FILE,
                    "%.400s/" PLAN " is in format %lld, and this program reads format %d. "
                    "Build it with the nltsp.c of that folder.",
                    folder->path, (long long)words[MARK_WORDS + 1], PLAN_FORMAT);
    *variants = (Words){words + HEADER_WORDS, words + bytes / 8};
    return NLTSP_OK;
}

/* The first variant that this CPU can run. Each starts with its target and the features that it
 * needs. */
static nltsp_status choose(Words variants, Words *chosen, const char **target) {
    uint64_t has[CPU_WORDS];
    char lacking[400] = "";
    read_features(has);
    while (variants.next < variants.end) {
        *chosen = take_list(&variants), *target = take_text(chosen), *lacking = 0;
        for (Words features = take_list(chosen); features.next < features.end;) {
            const char *name = take_text(&features);
            uint64_t word = has[take(&features)], mask = take(&features);
            size_t used = strlen(lacking);
            if (~word & mask)
                snprintf(lacking + used, sizeof lacking - used, "%s%s", used ? ", " : "", name);
        }
        if (!*lacking) return NLTSP_OK;
    }
    return fail(NLTSP_WRONG_CPU,
                "this model needs at least %s, and this CPU lacks %s. Tune again on this "
                "machine, or add its chip to --target, as in cpu:avx2,sse4.",
                *target, lacking);
}

static void take_ports(Words words, nltsp_port *port) {
    for (; words.next < words.end; port++) {
        Words own = take_list(&words), shape = take_list(&own);
        port->shape = shape.next, port->rank = shape.end - shape.next;
        port->example = take_list(&own).next;
        port->name = take_text(&own), port->shape_text = take_text(&own);
        port->type = (nltsp_type)take(&own), port->element_bytes = take(&own);
        port->past = take(&own);
    }
}
