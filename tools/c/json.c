/* JSON text to msgpack and back. */
#include "internal.h"

#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <stdio.h>

#define MAX_DEPTH 120

typedef struct {
    const char *at;
    lx_params *params;
} parser;

/* strtod and printf follow the app's locale, whose decimal mark may be a comma. */
static locale_t enter_c_locale(void) { return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0)); }

static void leave_c_locale(locale_t previous) {
    locale_t ours = uselocale(previous);
    if (ours != previous) freelocale(ours);
}

static bool take(parser *p, const char *word) {
    p->at += strspn(p->at, " \t\r\n");
    if (strncmp(p->at, word, strlen(word))) return false;
    p->at += strlen(word);
    return true;
}

/* A length is known only at the end, so it is written at full width and filled in then. */
static size_t begin_sized(parser *p, char format) {
    char header[5] = {format};
    p->params->packer.callback(p->params, header, sizeof header);
    return p->params->bytes.size;
}

static bool end_sized(parser *p, size_t body, size_t length) {
    if (p->params->error.code[0]) return false;
    for (int i = 1; i <= 4; i++, length >>= 8) p->params->bytes.data[body - i] = (char)(length & 0xFF);
    return true;
}

static long parse_code_unit(parser *p) {
    char digits[5] = "";
    if (strncmp(p->at, "\\u", 2)) return -1;
    strncpy(digits, p->at + 2, 4);
    if (strspn(digits, "0123456789abcdefABCDEF") != 4) return -1;
    p->at += 6;
    return strtol(digits, NULL, 16);
}

/* Gives the number of UTF-8 bytes, or 0 for a bad escape. */
static size_t parse_escape(parser *p, char utf8[4]) {
    static const char names[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *name = p->at[1] ? strchr(names, p->at[1]) : NULL;
    if (name) {
        p->at += 2;
        utf8[0] = meanings[name - names];
        return 1;
    }
    long point = parse_code_unit(p);
    if (point >= 0xD800 && point < 0xE000) {
        long low = parse_code_unit(p);
        if (point >= 0xDC00 || low < 0xDC00 || low >= 0xE000) return 0;
        point = 0x10000 + ((point - 0xD800) << 10) + (low - 0xDC00);
    }
    if (point < 0) return 0;
    size_t size = point < 0x80 ? 1 : point < 0x800 ? 2 : point < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i; i--, point >>= 6) utf8[i] = (char)(0x80 | (point & 0x3F));
    utf8[0] = (char)("\x00\xC0\xE0\xF0"[size - 1] | point);
    return size;
}

static bool parse_string(parser *p) {
    if (!take(p, "\"")) return false;
    size_t body = begin_sized(p, (char)0xDB);
    while (*p->at != '"') {
        char utf8[4] = {*p->at};
        size_t size = 1;
        if ((unsigned char)*p->at < 0x20) return false;
        if (*p->at != '\\') p->at++;
        else if (!(size = parse_escape(p, utf8))) return false;
        msgpack_pack_str_body(&p->params->packer, utf8, size);
    }
    p->at++;
    return end_sized(p, body, p->params->bytes.size - body);
}

static bool is_digit(char character) { return character >= '0' && character <= '9'; }

static bool parse_number(parser *p) {
    char *real_end, *integer_end;
    const char *first = p->at + (*p->at == '-');
    size_t size = strspn(p->at, "-+.eE0123456789");
    const char *point = memchr(p->at, '.', size);
    double real = strtod(p->at, &real_end);
    /* strtod also reads +1, .5, 01, 2. and 0x10, and JSON has none of them. */
    if (!is_digit(*first) || (*first == '0' && is_digit(first[1])) || (point && !is_digit(point[1])))
        return false;
    if (real_end != p->at + size) return false;
    errno = 0;
    long long integer = strtoll(p->at, &integer_end, 10);
    if (integer_end == real_end && !errno) msgpack_pack_int64(&p->params->packer, integer);
    else msgpack_pack_double(&p->params->packer, real);
    p->at = real_end;
    return true;
}

static bool parse_value(parser *p, int depth) {
    if (take(p, "null")) return !msgpack_pack_nil(&p->params->packer);
    if (take(p, "true")) return !msgpack_pack_true(&p->params->packer);
    if (take(p, "false")) return !msgpack_pack_false(&p->params->packer);
    if (*p->at == '"') return parse_string(p);
    bool is_map = take(p, "{");
    if (!is_map && !take(p, "[")) return parse_number(p);
    if (depth == MAX_DEPTH) return false;
    size_t body = begin_sized(p, (char)(is_map ? 0xDF : 0xDD)), count = 0;
    while (!take(p, is_map ? "}" : "]")) {
        if (count++ && !take(p, ",")) return false;
        if (is_map && !(parse_string(p) && take(p, ":"))) return false;
        if (!parse_value(p, depth + 1)) return false;
    }
    return end_sized(p, body, count);
}

void lx_pack_json(lx_params *params, const char *what, const char *json) {
    parser p = {json, params};
    take(&p, "\xEF\xBB\xBF"); /* an editor's byte order mark */
    locale_t previous = enter_c_locale();
    bool valid = parse_value(&p, 0) && take(&p, "") && !*p.at;
    leave_c_locale(previous);
    if (!valid && !params->error.code[0])
        lx_fail(&params->error, "invalid_request", "%s is not JSON of at most %d levels: see byte %td", what,
                MAX_DEPTH, p.at - json);
}

void lx_put_json(lx_params *params, const char *key, const char *json) {
    if (!json) return;
    lx_key(params, key);
    lx_pack_json(params, key, json);
}

static void print_string(FILE *out, msgpack_object_str string) {
    fputc('"', out);
    for (size_t i = 0; i < string.size; i++) {
        unsigned char byte = (unsigned char)string.ptr[i];
        if (byte < 0x20) fprintf(out, "\\u%04x", byte);
        else fprintf(out, byte == '"' || byte == '\\' ? "\\%c" : "%c", byte);
    }
    fputc('"', out);
}

static void print_real(FILE *out, double real) {
    char digits[32];
    /* 15 digits print 0.1 as 0.1; some numbers need 17 to be read back the same. */
    snprintf(digits, sizeof digits, "%.15g", real);
    fprintf(out, "%.*g", strtod(digits, NULL) == real ? 15 : 17, real);
}

static void print_value(FILE *out, msgpack_object value) {
    switch (value.type) {
    case MSGPACK_OBJECT_BOOLEAN: fputs(value.via.boolean ? "true" : "false", out); break;
    case MSGPACK_OBJECT_POSITIVE_INTEGER: fprintf(out, "%" PRIu64, value.via.u64); break;
    case MSGPACK_OBJECT_NEGATIVE_INTEGER: fprintf(out, "%" PRId64, value.via.i64); break;
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64: print_real(out, value.via.f64); break;
    case MSGPACK_OBJECT_STR: print_string(out, value.via.str); break;
    case MSGPACK_OBJECT_ARRAY:
        fputc('[', out);
        for (size_t i = 0; i < value.via.array.size; i++) {
            if (i) fputc(',', out);
            print_value(out, value.via.array.ptr[i]);
        }
        fputc(']', out);
        break;
    case MSGPACK_OBJECT_MAP:
        fputc('{', out);
        for (size_t i = 0; i < value.via.map.size; i++) {
            if (i) fputc(',', out);
            print_string(out, lx_text(value.via.map.ptr[i].key));
            fputc(':', out);
            print_value(out, value.via.map.ptr[i].val);
        }
        fputc('}', out);
        break;
    default: fputs("null", out);
    }
}

char *lx_to_json(msgpack_object value) {
    char *json = NULL;
    size_t size;
    FILE *out = open_memstream(&json, &size);
    if (!out) return NULL;
    locale_t previous = enter_c_locale();
    print_value(out, value);
    leave_c_locale(previous);
    bool failed = ferror(out);
    if (!fclose(out) && !failed) return json;
    free(json);
    return NULL;
}
